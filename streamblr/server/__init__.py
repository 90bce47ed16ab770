"""`streamblr serve`: a model behind HTTP, whose updates are durable before they are acknowledged."""
