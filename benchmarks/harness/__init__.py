"""What every section shares: starting ranks, timing, tables and pages."""
