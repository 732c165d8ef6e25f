"""What each shard has left, through every edit of shards and of the length of rows."""
