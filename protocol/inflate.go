package protocol

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/snappy"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/buffer"
)

var (
	gzipReaders, lz4Readers, zstdReaders sync.Pool

	errInflatesTooFar = errors.New("too large when decompressed")
)

// inflate decompresses src onto the end of r.data, up to maxBytes in all, and notes the client's dialect.
func (r *Records) inflate(src []byte, maxBytes int) error {
	if r.inflated == nil {
		r.inflated = buffer.Get(min(2*len(src), maxBytes))
	}
	var err error
	switch r.Codec {
	case Gzip:
		err = inflateGzip(r.inflated, src, maxBytes)
	case Snappy:
		r.dialect.xerial, err = inflateSnappy(r.inflated, src, maxBytes)
	case LZ4:
		r.dialect.oldLZ4, err = inflateLZ4(r.inflated, src, maxBytes, r.Magic)
	default:
		err = inflateZstd(r.inflated, src, maxBytes)
	}
	r.data = r.inflated.B
	switch {
	case errors.Is(err, errInflatesTooFar):
		return &BatchError{kerr.MessageTooLarge.Code, fmt.Sprintf("the batch decompresses to more than %d bytes", maxBytes)}
	case err != nil:
		return corrupt(fmt.Sprintf("the batch is not valid %s: %v", r.Codec, err))
	}
	return nil
}

func inflateGzip(dst *buffer.Buffer, src []byte, maxBytes int) error {
	r, ok := gzipReaders.Get().(*gzip.Reader)
	if !ok {
		r = new(gzip.Reader)
	}
	defer gzipReaders.Put(r)
	if err := r.Reset(bytes.NewReader(src)); err != nil {
		return err
	}
	return readAll(dst, r, maxBytes)
}

// inflateSnappy tells the two framings apart by content, as brokers do.
func inflateSnappy(dst *buffer.Buffer, src []byte, maxBytes int) (xerial bool, err error) {
	const xerialMagic, xerialHeaderSize = "\x82SNAPPY\x00", 16
	if len(src) < xerialHeaderSize || string(src[:len(xerialMagic)]) != xerialMagic {
		return false, inflateSnappyBlock(dst, src, maxBytes)
	}
	for blocks := (kbin.Reader{Src: src[xerialHeaderSize:]}); len(blocks.Src) > 0 && err == nil; {
		err = inflateSnappyBlock(dst, blocks.Span(int(blocks.Int32())), maxBytes)
	}
	return true, err
}

func inflateSnappyBlock(dst *buffer.Buffer, block []byte, maxBytes int) error {
	const maxRatio = 22 // snappy's best: 64 bytes from 3
	n, err := snappy.DecodedLen(block)
	switch {
	case err != nil:
		return err
	case n/maxRatio > len(block):
		return snappy.ErrCorrupt
	case n > maxBytes-len(dst.B):
		return errInflatesTooFar
	}
	dst.Grow(n)
	end := len(dst.B) + n
	if _, err := snappy.DecodeStrict(dst.B[len(dst.B):end], block); err != nil {
		return err
	}
	dst.B = dst.B[:end]
	return nil
}

func inflateLZ4(dst *buffer.Buffer, src []byte, maxBytes int, magic int8) (oldChecksum bool, err error) {
	const frameMagic, independentBlocks, hasContentSize = "\x04\x22\x4d\x18", 0x20, 0x08
	size := lz4MinHeaderSize
	if len(src) >= size && src[lz4DescriptorAt]&hasContentSize != 0 {
		size += 8
	}
	if len(src) < size || string(src[:lz4DescriptorAt]) != frameMagic {
		return false, errors.New("no frame header")
	}
	if src[lz4DescriptorAt]&independentBlocks == 0 {
		return false, errors.New("its blocks depend on each other, which Kafka does not read")
	}
	header := bytes.Clone(src[:size])
	if magic == 0 { // brokers ignore this checksum in magic 0
		header[size-1] = lz4HeaderChecksum(header[lz4DescriptorAt : size-1])
	}

	r, ok := lz4Readers.Get().(*lz4.Reader)
	if !ok {
		r = lz4.NewReader(nil)
	}
	defer lz4Readers.Put(r)
	r.Reset(io.MultiReader(bytes.NewReader(header), bytes.NewReader(src[size:])))
	return header[size-1] != src[size-1], readAll(dst, r, maxBytes)
}

func inflateZstd(dst *buffer.Buffer, src []byte, maxBytes int) (err error) {
	r, ok := zstdReaders.Get().(*zstd.Decoder)
	if !ok {
		const brokersMaxWindow = 128 << 20
		if r, err = zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(brokersMaxWindow)); err != nil {
			return err
		}
	}
	defer zstdReaders.Put(r)
	if err := r.Reset(bytes.NewReader(src)); err != nil {
		return err
	}
	return readAll(dst, r, maxBytes)
}

func readAll(dst *buffer.Buffer, r io.Reader, maxBytes int) error {
	for {
		dst.Grow(1)
		n, err := r.Read(dst.B[len(dst.B):min(cap(dst.B), maxBytes+1)])
		dst.B = dst.B[:len(dst.B)+n]
		switch {
		case len(dst.B) > maxBytes:
			return errInflatesTooFar
		case err == io.EOF: // a wrapped EOF is a cut-off stream, not its end
			return nil
		case err != nil:
			return err
		}
	}
}
