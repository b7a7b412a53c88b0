"""Pages about the record itself: whether it verifies, and what is held, erased or expired."""
