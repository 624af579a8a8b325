"""The file front ends: SavedModels, GraphDefs and JSON reports."""
