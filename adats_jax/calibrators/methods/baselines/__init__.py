"""Published methods to compare with. docs/methods.md has their formulas."""
