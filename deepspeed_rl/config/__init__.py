"""From ds.json to frozen, typed settings."""
