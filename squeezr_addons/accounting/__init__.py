"""Usage records, savings and costs."""
