"""What a run measures of itself: speeds, token counts, shapes and traces."""
