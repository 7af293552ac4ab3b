"""The types that every layer shares: mappings, events, facts, frames and file ids."""
