"""Seeing where time goes. A recorder logs bare events, and all the rest is worked out later."""
