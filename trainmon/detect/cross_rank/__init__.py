"""The rules that compare ranks. No rank sees another's records, so they run in the reader."""
