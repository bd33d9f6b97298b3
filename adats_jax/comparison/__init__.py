"""Is a method worth using? Intervals against one temperature, and a verdict."""
