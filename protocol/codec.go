package protocol

import (
	"bytes"
	"iter"
	"slices"
	"strconv"
	"sync"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/s2"
	"github.com/klauspost/compress/snappy/xerial"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
)

// Codec is the compression of a batch, numbered as in its attributes.
type Codec int8

// The codecs. Zstd needs magic 2.
const (
	None Codec = iota
	Gzip
	Snappy
	LZ4
	Zstd
)

// String returns the codec's name as in a producer's compression.type.
func (c Codec) String() string {
	if c < None || c > Zstd {
		return "codec " + strconv.Itoa(int(c))
	}
	return [...]string{"none", "gzip", "snappy", "lz4", "zstd"}[c]
}

// compressorBytes returns the size of a compressor's own state.
func (c Codec) compressorBytes() int {
	return [...]int{Gzip: 1280 << 10, Snappy: 256 << 10, LZ4: 512 << 10, Zstd: 7 << 20}[c]
}

// dialect is how a client framed its codec. Pieces keep it, since the broker is known to read it.
type dialect struct {
	xerial bool // snappy in the framing of the Java library, not as one raw block
	oldLZ4 bool // the lz4 header checksum also covers the magic number (magic 0 only, KIP-57)
}

// An lz4 frame starts with a 4-byte magic number, a descriptor, and a checksum byte.
const (
	lz4DescriptorAt  = 4
	lz4MinHeaderSize = 7
)

// lz4HeaderChecksum returns the second byte of the xxHash32 of covered. The lz4 package does not export that
// hash, but it ends every frame with the hash of the frame's content.
func lz4HeaderChecksum(covered []byte) byte {
	var out bytes.Buffer
	w := lz4.NewWriter(&out)
	_ = w.Apply(lz4.BlockSizeOption(lz4.Block64Kb), lz4.ChecksumOption(true))
	_, _ = w.Write(covered)
	_ = w.Close()
	return out.Bytes()[out.Len()-3]
}

var gzipWriters, lz4Writers, zstdWriters sync.Pool

// compressionBlock is a block of lz4, and two of snappy in the Java library's framing.
const compressionBlock = 64 << 10

// compressesByBlock reports whether each compressionBlock is compressed by itself.
func (c Codec) compressesByBlock(d dialect) bool { return c == LZ4 || c == Snappy && d.xerial }

// compressBlocks is compress for such a codec, with the source in parts. All but the last are whole blocks.
func compressBlocks(dst []byte, parts iter.Seq[[]byte], codec Codec, d dialect) []byte {
	if codec == Snappy {
		framed := dst[len(dst):]
		for part := range parts {
			framed = xerial.Encode(framed, part)
		}
		return append(dst, framed...)
	}
	w, ok := lz4Writers.Get().(*lz4.Writer)
	if !ok {
		w = lz4.NewWriter(nil)
		_ = w.Apply(lz4.BlockSizeOption(lz4.Block64Kb), lz4.ChecksumOption(false))
	}
	defer lz4Writers.Put(w)
	out := bytes.NewBuffer(dst)
	w.Reset(out)
	for part := range parts {
		_, _ = w.Write(part)
	}
	_ = w.Close()
	if header := out.Bytes()[len(dst):]; d.oldLZ4 {
		header[lz4MinHeaderSize-1] = lz4HeaderChecksum(header[:lz4MinHeaderSize-1])
	}
	return out.Bytes()
}

// compress appends src to dst, compressed. The same input always gives the same output.
// Errors are dropped because the options are constant and the writers write to memory.
func compress(dst, src []byte, codec Codec, d dialect) []byte {
	if codec.compressesByBlock(d) {
		return compressBlocks(dst, slices.Values([][]byte{src}), codec, d)
	}
	switch codec {
	case Gzip:
		w, ok := gzipWriters.Get().(*gzip.Writer)
		if !ok {
			w = gzip.NewWriter(nil)
		}
		defer gzipWriters.Put(w)
		out := bytes.NewBuffer(dst)
		w.Reset(out)
		_, _ = w.Write(src)
		_ = w.Close()
		return out.Bytes()

	case Snappy:
		dst = slices.Grow(dst, s2.MaxEncodedLen(len(src)))
		return append(dst, s2.EncodeSnappy(dst[len(dst):cap(dst)], src)...)

	case Zstd:
		w, ok := zstdWriters.Get().(*zstd.Encoder)
		if !ok {
			w, _ = zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithEncoderCRC(false), zstd.WithWindowSize(2<<20))
		}
		defer zstdWriters.Put(w)
		return w.EncodeAll(src, dst)

	default:
		return append(dst, src...)
	}
}
