"""Rules that omit text. Each omitted range gets a marker, through which the original can be expanded."""
