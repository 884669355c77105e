"""Running launches under the race checker."""
