"""Target assignment for detection losses."""
