"""From a decoded picture to what a network is given."""
