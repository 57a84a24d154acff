"""How the services keep their state on disk. Everything here blocks, so call it off the loop."""
