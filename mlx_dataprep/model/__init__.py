"""A model's files, tokenizer, rendering and trained spans."""
