api_keys:
- sha256:8a312e76351b35b14f14010ae4a918c86143febd5e2e3ec47f9a10cc45561727
auditor_keys:
- sha256:79e7edadf50446be45904fc46e99d502000ed6a3ed9ce4f9194e701460536db6
retention: 100y
watermark:
  key: acme-1
