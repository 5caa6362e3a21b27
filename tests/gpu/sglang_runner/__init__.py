"""SGLang's real GPU runner and graph runner, interpreted on the CPU, around our GPU classes."""
