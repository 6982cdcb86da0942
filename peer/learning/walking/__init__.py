"""Walk algorithms as short files, as users write theirs, and what runs them."""
