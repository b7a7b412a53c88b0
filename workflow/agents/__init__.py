"""An agent: a model that picks tools, spelt out as ordinary nodes, routes and gates."""
