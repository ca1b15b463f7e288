"""Text compression rules. They take and return text, and know nothing about conversations or APIs."""
