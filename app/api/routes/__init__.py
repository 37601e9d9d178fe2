"""The routers, with one module per resource."""
