"""What ops lower to: tensors defined element by element, with no word about any back end."""
