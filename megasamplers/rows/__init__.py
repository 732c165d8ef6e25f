"""From documents to rows of tokens, chunked or packed."""
