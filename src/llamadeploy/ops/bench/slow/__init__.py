"""Why a running server is slow. It only looks, and sends the model nothing."""
