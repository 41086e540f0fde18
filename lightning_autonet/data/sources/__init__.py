"""Where labelled images and text come from: listing them, and decoding them."""
