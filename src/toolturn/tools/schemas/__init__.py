"""JSON Schema as people have it, rewritten into what the API accepts. Imported only when first needed."""
