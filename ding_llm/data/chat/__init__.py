"""Conversations as token ids: templates, tool calls and reasoning."""
