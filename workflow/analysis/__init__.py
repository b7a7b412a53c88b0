"""What can be told about a flow from its graph alone."""
