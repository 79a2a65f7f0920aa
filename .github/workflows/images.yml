name: Images

on:
  push:
    branches: [main]
    paths: [Dockerfile.*, docker/**, src/llamadeploy/image/**, .github/workflows/images.yml]
    tags: ["v*"]
  workflow_dispatch:
    inputs:
      targets:
        description: Names from `llamadeploy targets`, with spaces between. Empty for all.

permissions:
  contents: read

concurrency: images-${{ github.ref }}

jobs:
  matrix:
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    outputs:
      targets: ${{ steps.list.outputs.targets }}
    steps:
      - uses: actions/checkout@v7
      - id: list
        shell: bash
        env:
          WANTED: ${{ inputs.targets }}
        run: |
          targets=$(./llamadeploy targets --json | jq --compact-output '
            [.targets[] | select(.dockerfile)
                        | select(env.WANTED == "" or (.name | IN(env.WANTED | splits(" +"))))
                        | {name, platform}]')
          echo "targets=$targets" >> "$GITHUB_OUTPUT"
      - name: Make the release that holds the archives
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          ref=$(cat docker/llama-ref)
          gh release view "llama-$ref" >/dev/null 2>&1 ||
            gh release create "llama-$ref" --target "$GITHUB_SHA" --latest=false \
              --title "llama.cpp $ref" --notes "llama-server for each target, as llamadeploy downloads it."

  build:
    needs: matrix
    name: ${{ matrix.target.name }}
    strategy:
      fail-fast: false
      matrix:
        target: ${{ fromJSON(needs.matrix.outputs.targets) }}
    runs-on: ${{ matrix.target.platform == 'linux/arm64' && 'ubuntu-24.04-arm' || 'ubuntu-24.04' }}
    timeout-minutes: 300
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v7
      - name: Make room for the CUDA base
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc /opt/hostedtoolcache
      - id: recipe
        name: Ask llamadeploy for the recipe
        shell: bash
        env:
          TARGET: ${{ matrix.target.name }}
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}
          # By the runner's cores: a number that followed the free RAM would spoil the cache.
          ./llamadeploy build --target "$TARGET" --registry "$image" --jobs "$(nproc)" --dry-run --json > recipe.json
          {
            echo "image=$image"
            echo "tag=$(jq -r .tag recipe.json)"
            echo "dockerfile=$(jq -r .dockerfile recipe.json)"
            echo "args<<END"
            jq -r '.build_args | to_entries[] | "\(.key)=\(.value)"' recipe.json
            echo "END"
            echo "tags<<END"
            jq -r .tag recipe.json # the one that `up --registry` pulls
            echo "$image:$TARGET-sha-${GITHUB_SHA::12}"
            if [[ $GITHUB_REF_TYPE == tag ]]; then echo "$image:$TARGET-$GITHUB_REF_NAME"; fi
            if [[ $GITHUB_REF == refs/heads/main ]]; then echo "$image:$TARGET-latest"; fi
            echo "END"
          } >> "$GITHUB_OUTPUT"
      - uses: docker/setup-buildx-action@v4
      - uses: docker/login-action@v4
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ secrets.GITHUB_TOKEN }}
      - uses: docker/build-push-action@v7
        with:
          context: .
          file: ${{ steps.recipe.outputs.dockerfile }}
          platforms: ${{ matrix.target.platform }}
          build-args: ${{ steps.recipe.outputs.args }}
          tags: ${{ steps.recipe.outputs.tags }}
          labels: org.opencontainers.image.source=${{ github.server_url }}/${{ github.repository }}
          push: true
          cache-from: type=registry,ref=${{ steps.recipe.outputs.image }}:${{ matrix.target.name }}-cache
          cache-to: type=registry,ref=${{ steps.recipe.outputs.image }}:${{ matrix.target.name }}-cache,mode=max
      - name: Publish the image's server as an archive, with its checksum
        env:
          GH_TOKEN: ${{ github.token }}
          IMAGE: ${{ steps.recipe.outputs.tag }}
          TARGET: ${{ matrix.target.name }}
        run: |
          ref=$(cat docker/llama-ref)
          archive=llama-$ref-$TARGET.tar.gz
          docker cp "$(docker create "$IMAGE"):/app" app
          sh docker/archive.sh app "$archive"
          gh release upload "llama-$ref" "$archive" "$archive.sha256" --clobber
