"""One rank reads, and sends each of the others its share."""
