package protocol

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"iter"
	"sync"

	"github.com/golang/snappy"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/s2"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"github.com/twmb/franz-go/pkg/kbin"
)

var gzipReaders, lz4Readers, zstdReaders sync.Pool

// inflate decompresses src onto the end of r.data, and notes the client's dialect.
func (r *Records) inflate(src []byte) error {
	err := r.grow(max(min(r.Codec.likelySize(src), r.maxBytes-len(r.data)), 1))
	if err != nil {
		return err
	}
	switch r.Codec {
	case Gzip:
		err = r.inflateGzip(src)
	case Snappy:
		err = r.inflateSnappy(src)
	case LZ4:
		err = r.inflateLZ4(src)
	default:
		err = r.inflateZstd(src)
	}
	r.data = r.inflated.B
	if _, named := errors.AsType[*BatchError](err); err != nil && !named {
		return corrupt(fmt.Sprintf("the batch is not valid %s: %v", r.Codec, err))
	}
	return err
}

// likelySize guesses what src decompresses to. Each codec can say or suggest so, and is believed up to some ratio.
func (c Codec) likelySize(src []byte) int {
	const bestGzipRatio, usualZstdRatio, believableZstdRatio = 1032, 8, 64
	switch {
	case c == Gzip && len(src) >= 4:
		return min(int(binary.LittleEndian.Uint32(src[len(src)-4:]))+1, bestGzipRatio*len(src)) // one more byte finds the end
	case c == Snappy:
		size := 0
		for block := range snappyBlocks(src) {
			n, err := s2.DecodedLen(block)
			if err != nil {
				break
			}
			size += n
		}
		return min(size, bestSnappyRatio*len(src))
	case c == Zstd:
		if h := new(zstd.Header); h.Decode(src) == nil && h.HasFCS && h.FrameContentSize <= believableZstdRatio*uint64(len(src)) {
			return int(h.FrameContentSize)
		}
		return usualZstdRatio * len(src)
	case c == LZ4 && len(src) >= lz4MinHeaderSize:
		return likelyLZ4Size(src)
	}
	return 2 * len(src)
}

// likelyLZ4Size takes the blocks to be full, as all but the last are unless the client flushed.
func likelyLZ4Size(src []byte) int {
	const hasBlockChecksums, storedBit, believableRatio = 0x10, 1 << 31, 8
	blocks, size := kbin.Reader{Src: src}, 1 // one more byte finds the end
	blocks.Span(lz4HeaderSize(src))
	for len(blocks.Src) >= 4 {
		length := int(binary.LittleEndian.Uint32(blocks.Span(4)) &^ storedBit)
		if blocks.Span(length); length == 0 || !blocks.Ok() {
			break
		}
		if size += min(believableRatio*length, lz4BlockBytes(src)); src[lz4DescriptorAt]&hasBlockChecksums != 0 {
			blocks.Span(4)
		}
	}
	return size
}

func lz4HeaderSize(src []byte) int {
	const hasContentSize = 0x08
	if len(src) >= lz4MinHeaderSize && src[lz4DescriptorAt]&hasContentSize != 0 {
		return lz4MinHeaderSize + 8
	}
	return lz4MinHeaderSize
}

// lz4BlockBytes returns the most that a block of the frame decompresses to.
func lz4BlockBytes(header []byte) int { return 1 << (8 + 2*(header[lz4DescriptorAt+1]>>4&7)) }

func (r *Records) inflateGzip(src []byte) error {
	const readerBytes = 64 << 10
	if err := r.Take(readerBytes); err != nil {
		return err
	}
	defer r.Give(readerBytes)
	reader, ok := gzipReaders.Get().(*gzip.Reader)
	if !ok {
		reader = new(gzip.Reader)
	}
	defer gzipReaders.Put(reader)
	if err := reader.Reset(bytes.NewReader(src)); err != nil {
		return err
	}
	return r.readAll(reader)
}

const (
	xerialMagic, xerialHeaderSize = "\x82SNAPPY\x00", 16
	bestSnappyRatio               = 22 // 64 bytes from 3
)

// isXerial tells snappy's two framings apart by content, as brokers do.
func isXerial(src []byte) bool {
	return len(src) >= xerialHeaderSize && string(src[:len(xerialMagic)]) == xerialMagic
}

// snappyBlocks yields an empty block in place of one that is cut off.
func snappyBlocks(src []byte) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		if !isXerial(src) {
			yield(src)
			return
		}
		for blocks := (kbin.Reader{Src: src[xerialHeaderSize:]}); len(blocks.Src) > 0; {
			if !yield(blocks.Span(int(blocks.Int32()))) {
				return
			}
		}
	}
}

func (r *Records) inflateSnappy(src []byte) error {
	r.dialect.xerial = r.dialect.xerial && isXerial(src)
	for block := range snappyBlocks(src) {
		if err := r.inflateSnappyBlock(block); err != nil {
			return err
		}
	}
	return nil
}

func (r *Records) inflateSnappyBlock(block []byte) error {
	dst := r.inflated
	n, err := s2.DecodedLen(block)
	switch {
	case err != nil:
		return err
	case n/bestSnappyRatio > len(block):
		return snappy.ErrCorrupt
	case n > r.maxBytes-len(dst.B):
		return r.overBudget()
	}
	if err := r.grow(n); err != nil {
		return err
	}
	end := len(dst.B) + n
	// S2's decoder takes an offset of 0, which a broker rejects, and its strict one has no assembly.
	if _, err := snappy.Decode(dst.B[len(dst.B):end], block); err != nil {
		return err
	}
	dst.B = dst.B[:end]
	return nil
}

func (r *Records) inflateLZ4(src []byte) error {
	const frameMagic, independentBlocks = "\x04\x22\x4d\x18", 0x20
	size := lz4HeaderSize(src)
	if len(src) < size || string(src[:lz4DescriptorAt]) != frameMagic {
		return errors.New("no frame header")
	}
	if src[lz4DescriptorAt]&independentBlocks == 0 {
		return errors.New("its blocks depend on each other, which Kafka does not read")
	}
	header := bytes.Clone(src[:size])
	if r.Magic == 0 { // brokers ignore this checksum in magic 0
		header[size-1] = lz4HeaderChecksum(header[lz4DescriptorAt : size-1])
		r.dialect.oldLZ4 = header[size-1] != src[size-1]
	}
	// The reader holds a block twice, at the size that the header claims.
	blockBytes := lz4BlockBytes(header)
	if err := r.Take(2 * blockBytes); err != nil {
		return err
	}
	defer r.Give(2 * blockBytes)

	reader, ok := lz4Readers.Get().(*lz4.Reader)
	if !ok {
		reader = lz4.NewReader(nil)
	}
	defer lz4Readers.Put(reader)
	reader.Reset(io.MultiReader(bytes.NewReader(header), bytes.NewReader(src[size:])))
	return r.readAll(reader)
}

// inflateZstd starts again with a larger buffer when it runs out. Streaming would instead allocate whatever window the
// frame claims.
func (r *Records) inflateZstd(src []byte) (err error) {
	const decoderBytes = 512 << 10
	if err := r.Take(decoderBytes); err != nil {
		return err
	}
	defer r.Give(decoderBytes)
	decoder, ok := zstdReaders.Get().(*zstd.Decoder)
	if !ok {
		if decoder, err = zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecodeAllCapLimit(true)); err != nil {
			return err
		}
	}
	defer zstdReaders.Put(decoder)

	const maxBlockBytes = 128 << 10
	for dst, capacity := r.inflated, 0; ; capacity = 4 * cap(dst.B) {
		if err := r.grow(min(capacity, r.maxBytes)); err != nil {
			return err
		}
		space := min(cap(dst.B), r.maxBytes)
		out, err := decoder.DecodeAll(src, dst.B[:0:space])
		// Out of space within a block, the decoder can blame the block.
		if full := errors.Is(err, zstd.ErrDecoderSizeExceeded) || err != nil && len(out)+maxBlockBytes > space && space < r.maxBytes; !full {
			dst.B = append(dst.B, out[:min(len(out), space)]...)
			return err
		}
		if space == r.maxBytes {
			return r.overBudget()
		}
	}
}

func (r *Records) readAll(src io.Reader) error {
	for dst := r.inflated; ; {
		into := []byte{0} // at the bound, only to see whether the stream ends
		if len(dst.B) < r.maxBytes {
			if err := r.grow(1); err != nil {
				return err
			}
			into = dst.B[len(dst.B):min(cap(dst.B), r.maxBytes)]
		}
		n, err := src.Read(into)
		if len(dst.B)+n > r.maxBytes {
			return r.overBudget()
		}
		dst.B = dst.B[:len(dst.B)+n]
		switch {
		case err == io.EOF: // a wrapped EOF is a cut-off stream, not its end
			return nil
		case err != nil:
			return err
		}
	}
}
