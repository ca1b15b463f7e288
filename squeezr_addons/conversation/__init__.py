"""Decides and stores the rewrites of each conversation. Independent of any model API and of mitmproxy."""
