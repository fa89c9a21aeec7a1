"""From corpus files to text shards: listing, formats, fields, streams and sampling."""
