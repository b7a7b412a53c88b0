"""Flows that show how Vidima is used, and the outside services they talk to. `vidima demo` runs them."""
