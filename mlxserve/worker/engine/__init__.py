"""From tokens to tokens: scheduling, caches and sampling."""
