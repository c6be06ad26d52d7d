"""Everything that exists only for the users of msProbe's monitor."""
