"""From documents to rows of tokens. Nothing here knows of loaders or frameworks."""
