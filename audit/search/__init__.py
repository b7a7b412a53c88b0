"""Finding threads by the words in their content."""
