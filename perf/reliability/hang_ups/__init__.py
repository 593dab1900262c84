"""Thousands of streams hang up at once. How soon is the server free again?"""
