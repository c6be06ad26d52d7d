"""What trainmon must know of torch and its training engines: the only home of private APIs and patches."""
