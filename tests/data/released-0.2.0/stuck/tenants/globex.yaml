api_keys:
- sha256:88832c0986e52dabc63a2d0c3e2e20905d5b94ac955866db69e2ddf060d050e7
auditor_keys:
- sha256:246497711a200f233fab36e95c3cf0cc989d7dbcd45344857e7f5592692abb8b
retention: 100y
watermark:
  key: globex-1
