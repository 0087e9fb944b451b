"""How each kind of leaf gives up its shards, and is rebuilt from them."""
