"""The routes. Each module adds those of one resource."""
