"""The routes. Each module's `add_routes` adds those of one resource.

A route's docstring is its description in the OpenAPI schema, so it speaks to the API's user.
"""
