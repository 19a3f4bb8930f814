"""Intel's Observation Architecture (OA): recordings, metric sets and live streams."""
