"""How work runs: sharding, chunking, the compile cache and the terminal."""
