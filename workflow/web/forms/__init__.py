"""Django forms made from Python types."""
