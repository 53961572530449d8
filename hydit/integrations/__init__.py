"""hydit inside other libraries."""
