"""The status page, and the routes behind it. An admin key sees every key there, and another only itself."""
