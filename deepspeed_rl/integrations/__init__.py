"""Outside systems. The core reaches one only by name, through `plugins.integration`."""
