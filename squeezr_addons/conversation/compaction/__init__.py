"""Compaction: old tool calls, their results and earlier thinking are replaced by short indexes."""
